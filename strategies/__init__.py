"""The search strategies that come with autoq. They use its public API only, as a third party would."""
