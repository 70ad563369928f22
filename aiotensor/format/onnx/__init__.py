"""Reading and writing the initializers (the weights) of an ONNX model.

ONNX files are protobuf messages. They are decoded here, because protobuf's own library cannot read
a file by ranges. This package may import `aiotensor.core` and the shared modules of
`aiotensor.format`.

- `wire`: protobuf's wire format, and ONNX's numbers for fields and types.
- `reader`: finding the initializers and their data.
- `writer`: laying out a model that has only initializers.
"""
