"""Reading the tensors of an ONNX model, and writing tensors as a model's initializers.

ONNX files are protobuf messages. They are decoded here, because protobuf's own library cannot read
a file by ranges. This package may import `aiotensor.core` and the shared modules of
`aiotensor.format`.

- `wire`: protobuf's wire format, and ONNX's numbers for fields and types.
- `tensors`: one tensor's message, and where its data is.
- `graph`: the walk that finds every tensor of a model.
- `reader`: naming the tensors, and choosing which are the weights.
- `writer`: laying out a model that has only initializers.
"""
