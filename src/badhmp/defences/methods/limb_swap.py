"""The default guard."""

from badhmp.defences.audit.trigger_search import TriggerSearch
from badhmp.defences.guard.reference_guard import ReferenceGuard

DEFENCE = ReferenceGuard(auditor=TriggerSearch())
