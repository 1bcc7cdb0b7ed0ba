"""Internal: from an eval graph to a standard file, in QDQ or QOperator form."""
