"""The formats of a package. A new one is a `Format`, an entry here and a choice in `Register`."""

from trackstop.packaging.formats.code.format import CodeFormat
from trackstop.packaging.formats.protocol import Format
from trackstop.packaging.formats.pt2.format import Pt2Format
from trackstop.packaging.options import FormatName

FORMATS: dict[FormatName, Format] = {"pt2": Pt2Format(), "code": CodeFormat()}
"""In the order in which ``format="auto"`` tries them."""
