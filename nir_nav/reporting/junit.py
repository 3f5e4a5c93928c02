"""The checks as JUnit XML, which CI servers show as test results."""

from xml.etree import ElementTree

from nir_nav.verification.results import Verification


def render_junit(result: Verification) -> str:
    skipped_links = [link for link in result.links if link.status in ("not checked", "warning")]
    counts = {
        "tests": str(len(result.checks) + len(skipped_links)),
        "failures": str(sum(bool(check.failure) for check in result.checks)),
        "errors": "0",
        "skipped": str(len(skipped_links)),
    }
    root = ElementTree.Element("testsuites", counts)
    suite = ElementTree.SubElement(
        root, "testsuite", counts, name=_replace_control_characters(result.claim)
    )
    properties = ElementTree.SubElement(suite, "properties")
    for link in result.links:
        ElementTree.SubElement(
            properties, "property", name=link.name, value=_replace_control_characters(str(link))
        )

    def add_case(link_name: str, name: str, outcome: str, message: str | None) -> None:
        case = ElementTree.SubElement(
            suite,
            "testcase",
            classname=f"nirnav.verify.{link_name}",
            name=_replace_control_characters(name),
        )
        if message:
            ElementTree.SubElement(case, outcome, message=_replace_control_characters(message))

    for check in result.checks:
        add_case(check.link, check.name, "failure", check.failure)
    for link in skipped_links:
        add_case(link.name, f"{link.name} link", "skipped", link.summary)
    ElementTree.indent(root)
    return ElementTree.tostring(root, "unicode", xml_declaration=False) + "\n"


def _replace_control_characters(text: str) -> str:
    """XML has no way to write most control characters."""
    return "".join(character if character.isprintable() else "?" for character in text)
