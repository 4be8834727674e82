"""The audit that an ONNX file or a function gets, for any model."""

from badhmp.defences.audit.trigger_search import TriggerSearch

DEFENCE = TriggerSearch(use_gradients=False)
