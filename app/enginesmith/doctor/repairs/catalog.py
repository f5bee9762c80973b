"""Every repair, in the order in which they are tried: the least invasive first."""

from enginesmith.doctor.repairs import batch, constants
from enginesmith.doctor.repairs.repair import Repair

REPAIRS: tuple[Repair, ...] = (constants.REPAIR, batch.UNBAKE)
# These run only when an option asks for them.
ON_REQUEST = (batch.FREE,)
