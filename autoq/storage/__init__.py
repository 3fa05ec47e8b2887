"""The saved folder, the architectures that it names, and ONNX files."""
