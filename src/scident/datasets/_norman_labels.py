"""The perturbation labels of Norman et al. 2019, and the six gene programmes that its authors assigned."""

from __future__ import annotations

import re

# The order within a label matters: ctrl+ETS2 is in a programme and ETS2+ctrl is not.
_LABELS = {
    "G1 cell cycle arrest": """
        CDKN1A+ctrl ctrl+CDKN1A CDKN1B+ctrl CDKN1C+ctrl CDKN1B+CDKN1A CDKN1C+CDKN1A CDKN1C+CDKN1B
    """,
    "Erythroid": """
        ATL1+ctrl BPGM+SAMD1 CBL+CNN1 CBL+PTPN12 CBL+PTPN9 CBL+UBASH3B CNN1+UBASH3A PTPN1+ctrl PTPN12+PTPN9
        PTPN12+UBASH3A PTPN12+ZBTB25 SAMD1+PTPN12 SAMD1+UBASH3B UBASH3B+CNN1 UBASH3B+PTPN12 UBASH3B+PTPN9
        UBASH3B+UBASH3A UBASH3B+ZBTB25
    """,
    "Pioneer factors": """
        DUSP9+SNAI1 FOXA1+FOXF1 FOXA1+FOXL2 FOXA1+HOXB9 FOXA3+FOXA1 FOXA3+FOXL2 FOXA3+HOXB9 FOXA3+ctrl
        FOXF1+FOXL2 FOXF1+HOXB9 FOXL2+MEIS1 HOXA13+ctrl HOXC13+ctrl ctrl+HOXC13 LYL1+IER5L MIDN+ctrl
        POU3F2+CBFA2T3 POU3F2+FOXL2 TP73+ctrl ZBTB10+SNAI1
    """,
    "Granulocyte/apoptosis": """
        CEBPA+ctrl ctrl+CEBPA CEBPB+ctrl ctrl+CEBPB CEBPE+ctrl ctrl+CEBPE SPI1+ctrl ctrl+SPI1 CEBPB+CEBPA
        CEBPE+CEBPA CEBPE+CEBPB CEBPE+RUNX1T1 CEBPE+SPI1 ETS2+CEBPE FOSB+CEBPB FOSB+CEBPE JUN+CEBPA
        KLF1+CEBPA ZC3HAV1+CEBPA
    """,
    "Pro-growth": """
        KLF1+ctrl ctrl+KLF1 AHR+KLF1 CEBPE+KLF1 KLF1+BAK1 KLF1+MAP2K6 KLF1+TGFBR2
    """,
    "Megakaryocyte": """
        ctrl+ETS2 MAPK1+ctrl ctrl+MAPK1 CEBPB+MAPK1 ETS2+MAPK1 MAPK1+TGFBR2
    """,
}
PROGRAMME_OF = {"control": "control"} | {
    label: programme for programme, labels in _LABELS.items() for label in labels.split()
}

_DROPPED_CONTROL = ("NegCtrl1", "NegCtrl0")


def perturbation_label(identity: object) -> str | None:
    """Turn a guide identity into a label, or ``None`` if the protocol drops the cell.

    >>> perturbation_label("NegCtrl0_ETS2__NegCtrl0_ETS2"), perturbation_label("NegCtrl10_NegCtrl0;x")
    ('ctrl+ETS2', 'control')
    """
    if not isinstance(identity, str):
        return None
    guides = tuple(re.split(";|__", identity)[0].split("_")[:2])
    if guides == _DROPPED_CONTROL:
        return None
    label = "+".join("ctrl" if guide.startswith("NegCtrl") else guide for guide in guides)
    return "control" if label == "ctrl+ctrl" else label
