"""The default audit."""

from badhmp.defences.audit.trigger_search import TriggerSearch

DEFENCE = TriggerSearch()
