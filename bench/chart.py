"""Draws ratios as a bar chart in SVG."""

from html import escape

LABEL_WIDTH, BARS_WIDTH, ROW_HEIGHT, TOP = 400, 320, 24, 40


def draw_ratios(title: str, ratios: dict[str, float]) -> str:
    unit = BARS_WIDTH / max(1.0, *ratios.values())
    width, height = LABEL_WIDTH + BARS_WIDTH + 60, TOP + ROW_HEIGHT * len(ratios) + 12
    shapes = [
        f'<rect width="{width}" height="{height}" fill="white"/>',
        f'<text x="12" y="24" font-weight="bold">{escape(title)}</text>',
    ]
    for row, (label, ratio) in enumerate(ratios.items()):
        top, length = TOP + row * ROW_HEIGHT, round(ratio * unit)
        end = LABEL_WIDTH + max(length, round(unit))
        colour = "#2b6cb0" if ratio >= 1 else "#c05621"
        shapes += [
            f'<text x="{LABEL_WIDTH - 8}" y="{top + 14}" text-anchor="end">{escape(label)}</text>',
            f'<rect x="{LABEL_WIDTH}" y="{top}" width="{length}" height="18" fill="{colour}"/>',
            f'<text x="{end + 6}" y="{top + 14}">{ratio:.2f}x</text>',
        ]
    par = LABEL_WIDTH + round(unit)
    shapes.append(f'<path d="M{par} {TOP - 6}V{height - 8}" stroke="black" stroke-dasharray="3"/>')
    opening = (
        f'<svg xmlns="http://www.w3.org/2000/svg" viewBox="0 0 {width} {height}" width="{width}" '
        'font-family="sans-serif" font-size="13">'
    )
    return "\n".join([opening, *shapes, "</svg>\n"])
