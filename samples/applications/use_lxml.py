"""Builds, parses, queries and transforms documents: use_lxml.py SEED. Prints a digest."""

import hashlib
import random
import sys

from lxml import etree, html

STYLE = b"""<xsl:stylesheet version="1.0" xmlns:xsl="http://www.w3.org/1999/XSL/Transform">
<xsl:template match="/"><html><body><xsl:apply-templates select="//order">
  <xsl:sort select="@customer"/></xsl:apply-templates></body></html></xsl:template>
<xsl:template match="order"><div class="{@customer}"><xsl:value-of select="sum(item/@price)"/>
  <xsl:for-each select="item[@price &gt; 40]"><p><xsl:value-of select="concat(., '!')"/></p>
  </xsl:for-each></div></xsl:template></xsl:stylesheet>"""

chance, digest = random.Random(sys.argv[1]), hashlib.sha256()
transform = etree.XSLT(etree.fromstring(STYLE))
for _ in range(150):
    root = etree.Element("orders")
    for _ in range(chance.randrange(50, 150)):
        order = etree.SubElement(root, "order", customer=f"c{chance.randrange(99)}")
        for _ in range(chance.randrange(1, 8)):
            item = etree.SubElement(order, "item", price=str(chance.randrange(100)))
            item.text = "café & tea " * chance.randrange(1, 4)
    parsed = etree.fromstring(etree.tostring(root, pretty_print=True))
    page = html.fromstring(str(transform(parsed)))
    found = parsed.xpath("count(//order[item/@price > 90]/item[last()])")
    digest.update(f"{found} {page.text_content()}".encode() + etree.tostring(parsed, method="c14n"))
print(digest.hexdigest())
