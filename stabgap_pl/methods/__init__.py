"""The usual baselines and anchoring, each short enough to copy."""

from stabgap_pl.methods.agem import AGEM
from stabgap_pl.methods.anchoring import Anchoring
from stabgap_pl.methods.base import Method, mean_where
from stabgap_pl.methods.der import DERpp
from stabgap_pl.methods.er import ER
from stabgap_pl.methods.er_ace import ERACE
from stabgap_pl.methods.ewc import EWC
from stabgap_pl.methods.lwf import LwF

__all__ = ["AGEM", "ER", "ERACE", "EWC", "Anchoring", "DERpp", "LwF", "Method", "mean_where"]
