"""Steps through a recording of the lesson `leader-epochs`, and saves the steps of its failover as a GIF."""

import io
import re
import shutil
import sys
from pathlib import Path

from PIL import Image
from playwright.sync_api import sync_playwright

# The steps to show, in order, by their captions.
STEPS = [
    "fault kill 1",
    "broker 1: active → fenced",
    "leader 1 → 2",
    "broker 2 takes over",
    "expect write has acknowledged",
    "broker 1 cut offsets",
    "broker 1 caught up",
]
FRAME_MS = 2200
COLOURS = 255
# This puts the caption under the partition, and leaves out the rest of the page.
STYLE = """
header, aside, #lesson, #tabs, #explanation, .timeline, .accuracy { display: none !important; }
body.past { padding: 0; }
main { display: block; padding: 0; }
#partition { height: 100vh; border: 0; border-radius: 0; }
body.past #rewind-caption { min-height: 62px; }
"""


def screenshots(recording):
    with sync_playwright() as playwright:
        browser = playwright.chromium.launch(executable_path=shutil.which("chromium"))
        page = browser.new_page(viewport={"width": 880, "height": 480}, bypass_csp=True)
        page.goto(recording.resolve().as_uri())
        page.add_style_tag(content=STYLE)
        caption, onward = page.locator("#rewind-caption p"), page.locator("[data-rewind=next]")
        for step in STEPS:
            while step not in re.sub(r"\s", " ", caption.inner_text()):
                if onward.get_attribute("aria-disabled") == "true":
                    sys.exit(f"the recording has no step {step!r} after the ones before it")
                page.keyboard.press("ArrowRight")
                page.evaluate("new Promise(requestAnimationFrame)")
            yield Image.open(io.BytesIO(page.screenshot())).convert("RGB")


def save(frames, path):
    """All frames get one palette, so that the file holds only what differs between them."""
    width, height = frames[0].size
    sheet = Image.new("RGB", (width, height * len(frames)))
    for place, frame in enumerate(frames):
        sheet.paste(frame, (0, place * height))
    sheet = sheet.quantize(COLOURS, dither=Image.Dither.NONE)
    first, *rest = [sheet.crop((0, top, width, top + height)) for top in range(0, sheet.height, height)]
    first.save(path, save_all=True, append_images=rest, duration=FRAME_MS, loop=0, optimize=True)


if __name__ == "__main__":
    save(list(screenshots(Path(sys.argv[1]))), sys.argv[2])
