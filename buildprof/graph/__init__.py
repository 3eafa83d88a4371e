"""ONNX to ONNX: loading, simplifying, shapes, blocks and cuts."""
