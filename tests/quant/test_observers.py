import pytest
import torch
from torch.ao.quantization import observer as theirs

import autoq
from autoq.quant.ranges import OBSERVERS

pytestmark = pytest.mark.filterwarnings("ignore")


def squared_error(x, observer, qmax):
    scale, zero = observer.calculate_qparams()
    zero = zero + (qmax + 1) // 2 * (getattr(observer, "dtype", None) == torch.qint8)
    return (((x / scale).round() + zero).clamp(0, qmax).sub(zero) * scale - x).square().mean()


def test_a_histogram_widens_without_losing_counts():
    observer = autoq.HistogramObserver(bins=3)
    observer(torch.tensor([2.0, 3, 4, 5]))
    observer(torch.tensor([5.0, 6, 7, 8]))
    assert (observer.min_val, observer.max_val, observer.histogram.tolist()) == (2, 8, [2, 3, 3])


@pytest.mark.parametrize("name", ["MinMax", "MovingAverage", "Histogram"])
@pytest.mark.parametrize("symmetric", [False, True])
@pytest.mark.parametrize("reduce_range", [False, True])
@pytest.mark.parametrize("shape", [lambda x: x, torch.relu, lambda x: x**3, lambda x: x + 5])
def test_ranges_match_torchs_or_have_less_error(name, symmetric, reduce_range, shape):
    batches, qmax = [shape(torch.randn(4000)) for _ in range(3)], 127 if reduce_range else 255
    mine = getattr(autoq, f"{name}Observer")(symmetric=symmetric, reduce_range=reduce_range)
    scheme = torch.per_tensor_symmetric if symmetric else torch.per_tensor_affine
    other = getattr(theirs, f"{name}{'MinMax' * (name == 'MovingAverage')}Observer")(
        qscheme=scheme, dtype=torch.qint8 if symmetric else torch.quint8, reduce_range=reduce_range
    )
    for batch in batches:
        mine(batch), other(batch)
    torch.testing.assert_close((mine.min_val, mine.max_val), (other.min_val, other.max_val))
    x = torch.cat(batches)
    # The search for a range assumes evenly spread rounding errors, which a sample meets within a few percent.
    assert squared_error(x, mine, qmax) <= squared_error(x, other, qmax) * (1.03 if name == "Histogram" else 1.001)


def test_a_percentile_ignores_a_stray_value():
    observer = autoq.PercentileObserver(percentile=99.9)
    observer(torch.cat([torch.rand(10_000), torch.tensor([50.0])]))
    assert observer.calculate_qparams()[0] * 255 == pytest.approx(1, abs=0.05)


@pytest.mark.parametrize("cls", OBSERVERS.values())
def test_an_observer_round_trips_in_bounded_memory(cls):
    observer, twin = cls(), cls()
    size = sum(t.numel() for t in observer.state_dict().values())
    for x in torch.zeros(4), torch.randn(100), torch.empty(0), torch.tensor([1e30]):
        assert observer(x) is x
    twin.load_state_dict(observer.state_dict())
    assert twin.calculate_qparams() == observer.calculate_qparams()
    assert twin.calculate_qparams()[0].isfinite() and sum(t.numel() for t in twin.state_dict().values()) == size
    with pytest.raises(autoq.InputError, match="NaN"):
        observer(torch.tensor([torch.nan]))
