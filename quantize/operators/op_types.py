"""The op types of our domain that a saved model may hold, beside the pooling operators of `rewrites`."""

FIXED, LAST_VALUE, MOVING_AVG = "FixedQuantize", "LastValueQuantize", "MovingAvgQuantize"
QUANTIZER_GRAD = "FakeQuantizeGrad"
# These quantizers keep their range in variables.
VARIABLE_QUANTIZERS = (LAST_VALUE, MOVING_AVG)
QUANTIZERS = (FIXED, *VARIABLE_QUANTIZERS)

# TensorFlow's raw operators. The gradient of each min/max operator has its name plus "Gradient".
MIN_MAX_ARGS, MIN_MAX_VARS = "FakeQuantWithMinMaxArgs", "FakeQuantWithMinMaxVars"
MIN_MAX_PER_CHANNEL = "FakeQuantWithMinMaxVarsPerChannel"
MIN_MAX_OPS = (MIN_MAX_ARGS, MIN_MAX_VARS, MIN_MAX_PER_CHANNEL)
SCALED, SCALED_GRAD = "QuantizeAndDequantizeV4", "QuantizeAndDequantizeV4Grad"

# All of these operators round their input.
FAKE_QUANTIZERS = (*QUANTIZERS, *MIN_MAX_OPS, SCALED)
