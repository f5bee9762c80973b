"""Every repair, in the order in which they are tried: the least invasive first."""

from enginesmith.doctor.repairs import constants
from enginesmith.doctor.repairs.repair import Repair

REPAIRS: tuple[Repair, ...] = (constants.REPAIR,)
