"""Tells the Windows code pages for Latin letters apart, by whose alphabet a text keeps to."""

_WESTERN = ("àâæçéèêëîïôœùûüÿ", "áàâãçéêíñóôõúüºª", "àèéìíòóùúçïü", "áåäæéðíóöøúýþ")
_OTHERS = {
    "cp1250": ("ąćęłńóśźż", "áčďéěíňóřšťúůýž", "áäčďéíĺľňóôŕšťúýž", "čćđšž", "ăâîşţ"),
    "cp1254": ("âçğıİîöşûü",),
    "cp1257": ("ąčęėįšųūž", "āčēģīķļņšūž"),
}
_ENOUGH_LETTERS = 3
"""Fewer would not tell: the ø and è of a list of Western names are ř and č in Windows-1250."""


def latin_page(data: bytes) -> str:
    """Returns Windows-1252, unless the letters fit no Western language and all fit another one."""
    beyond = bytes(set(data) - set(range(128)))
    western = beyond.decode("cp1252", "replace")
    if any(_keeps_to(alphabet, western) for alphabet in _WESTERN):
        return "cp1252"
    for page, alphabets in _OTHERS.items():
        text = beyond.decode(page, "replace")
        own = {new.lower() for old, new in zip(western, text, strict=True) if new != old and new.isalpha()}
        if len(own) >= _ENOUGH_LETTERS and any(_keeps_to(alphabet, text) for alphabet in alphabets):
            return page
    return "cp1252"


def _keeps_to(alphabet: str, text: str) -> bool:
    letters = {one for one in text if one.isalpha() or one == "\N{REPLACEMENT CHARACTER}"}
    return letters <= {*alphabet, *alphabet.upper()}
