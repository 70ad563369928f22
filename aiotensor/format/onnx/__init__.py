"""The initializers of an ONNX model. protobuf's own library cannot read a file by ranges."""
