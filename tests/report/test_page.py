"""The report's page, as a user works it in a browser with the mouse and the keyboard."""

import pytest
from report.examples import LONG_NAME, MARKUP

PICKED = '.row[aria-selected="true"]'
ROWS = "#rows .row"
# The contrast of each piece of text with the nearest background behind it, as WCAG defines it
CONTRASTS = """(() => {
  const luminance = (colour) => colour.match(/[\\d.]+/g).slice(0, 3).map((x) => x / 255)
    .map((x) => (x <= 0.04045 ? x / 12.92 : ((x + 0.055) / 1.055) ** 2.4))
    .reduce((total, x, i) => total + x * [0.2126, 0.7152, 0.0722][i], 0.05);
  const behind = (x, colour = getComputedStyle(x).backgroundColor) =>
    colour === "rgba(0, 0, 0, 0)" ? behind(x.parentElement) : colour;
  const hasText = (x) => [...x.childNodes].some((child) => child.nodeType === 3 && child.data.trim());
  return [...document.querySelectorAll("header *, main *")].filter(hasText).map((x) => {
    const ratio = luminance(getComputedStyle(x)[x.tagName === "text" ? "fill" : "color"]) / luminance(behind(x));
    return Math.max(ratio, 1 / ratio);
  });
})()"""


def figures(browser):
    return dict(zip(browser.texts("#figures dt"), browser.texts("#figures dd"), strict=True))


def picked(browser):
    """The number of the picked op, whose row must be in view and whose details must be shown."""
    row, box, number = browser.box(PICKED), browser.box("#list"), browser.text(f"{PICKED} .number")
    assert (
        max(box["top"], 0) - 1 <= row["top"] and row["bottom"] <= min(box["bottom"], browser.value("innerHeight")) + 1
    )
    assert browser.text("#details h2").endswith(f"#{number}")
    return int(number)


def kinds(browser):
    return browser.texts(f"{ROWS} .kind")


def search(browser, text):
    browser.value("document.activeElement.blur()")
    browser.press("/", "Backspace")
    browser.type(text)


def test_a_page_without_a_device_names_its_source_and_paints_no_fallbacks(browser, opened):
    opened("plain", "op=2")
    assert browser.text("h1") == "net.onnx → net.tflite"
    assert figures(browser).items() >= {"Target": "tflite", "Quantization": "none", "Ops": "6 in, 6 out"}.items()
    assert not any(word in browser.text("body") for word in ("CPU", "NPU", "`", "the terminal counts"))
    assert set(browser.each("#edges circle", "x.getAttribute('fill')")) == {"var(--grey)"}


def test_a_gpu_is_called_a_gpu(browser, opened):
    opened("on_gpu", "op=0")
    assert figures(browser)["Placement"] == "1 on the GPU in 1 partition"
    assert "the GPU, in partition 1" in browser.text("#details") and "NPU" not in browser.text("body")


def test_counts_that_differ_from_the_terminals_are_explained(browser, opened):
    report = opened("on_device")
    in_file, listed = sum(report["ops_in_file"].values()), len(report["ops"])
    assert figures(browser).items() >= {"Quantization": "int8", "Ops": f"5 in, {in_file} out"}.items()
    note = browser.texts("#notes li")[0]
    assert f"the {in_file} ops of the .tflite" in note and f"the {listed} that the NPU is given: 2 fewer TRANS" in note


def test_a_picked_op_links_to_its_producers_and_readers_and_marks_their_edges(browser, opened):
    opened("plain")
    browser.click("#op-1")
    assert browser.texts("#details a") == ["TRANSPOSE #0", "TANH #2", "ADD #4"]
    assert "telling_end" in browser.text("#details")
    assert browser.texts(".row.producer .kind") == ["TRANSPOSE"]
    assert browser.texts(".row.reader .kind") == ["TANH", "ADD"]
    (edges,), add = browser.each("#edges .reader", "x.getBoundingClientRect().toJSON()"), browser.box("#op-4")
    assert add["top"] < edges["bottom"] < add["bottom"]
    assert len(set(browser.each("#edges path", "getComputedStyle(x).stroke"))) == 3
    browser.click("#details a", "ADD")
    assert picked(browser) == 4
    browser.press("ArrowRight")
    assert picked(browser) == 5 and "to the output y" in browser.text("#details")


def test_a_search_finds_fused_nodes_and_those_that_left_no_op(browser, opened):
    opened("plain")
    search(browser, "conv_head")
    assert kinds(browser) == ["TRANSPOSE", "CONV_2D"]
    for text in ("from:Conv node:act", "from:Relu op:conv_2d", "rewrites/activations.yaml"):
        search(browser, text)
        assert browser.texts(f"{ROWS} .node") == ["Conv conv_head + Relu"]
    search(browser, "passed_on")
    assert not kinds(browser) and "Identity passed_on: its result is" in browser.text("#without-ops")


def test_cpu_ops_show_their_reasons_grouped_and_searchable(browser, opened):
    opened("on_device", "filter=cpu")
    reasons = ["small has no such op", "on small the op needs a rank of two"]
    assert browser.texts(f"{ROWS} .remarks > .cpu") == [f"CPU {reasons[i]}" for i in (0, 1, 0)]
    assert browser.texts("#on-cpu tr")[1:] == [f"2 {reasons[0]} 2 TANH", f"1 {reasons[1]} 1 LOGISTIC"]
    assert browser.texts("#on-cpu code") == ["rank"] and "`" not in browser.text("body")
    browser.click("#on-cpu a", "rank")
    assert kinds(browser) == ["LOGISTIC"]
    search(browser, "no such")
    assert kinds(browser) == ["TANH", "TANH"]


def test_a_large_model_draws_few_rows_and_lanes_and_keeps_the_picked_row_in_view(browser, opened):
    opened("large", "op=2975")
    assert picked(browser) == 2975 and browser.text("#count") == "3,000 ops"
    assert len(kinds(browser)) < 60 and browser.box("#edges")["width"] < 80
    assert browser.box("#edges .producer")["top"] < browser.box("#list")["top"]  # it comes from op 25
    search(browser, "cos t1500")
    assert browser.text("#count") == "1 of 3,000 ops"
    browser.press("Enter")
    assert picked(browser) == 1499
    search(browser, "")
    assert browser.text("#count") == "3,000 ops" and picked(browser) == 1499
    browser.press("Enter")
    for keys, number in (["ArrowDown"] * 2, 1501), (["End"], 2999), (["Home", "ArrowUp"], 0):
        browser.press(*keys)
        assert picked(browser) == number


def test_the_view_follows_the_address(browser, opened):
    opened("plain", "op=1")
    browser.change_address("location.hash = 'op=3'")
    assert picked(browser) == 3
    browser.click("#op-4")
    browser.press("/", *"conv_2d")
    browser.until("location.hash === '#op=4&filter=conv_2d'")
    browser.reload()
    assert kinds(browser) == ["CONV_2D"] * 2 and browser.each("#search", "x.value") == ["conv_2d"]
    for number in (4, 3):  # all the typing is one step
        browser.change_address("history.back()")
        assert picked(browser) == number and len(kinds(browser)) == 6
    browser.change_address("location.hash = 'op=99&signature=none&filter=%22%'")
    assert browser.texts("#details h2") == [] and browser.text("#rows") == "No op matches the filter."


def test_a_narrow_window_has_the_details_under_the_list_and_names_keep_their_end(browser, opened):
    opened("plain", "op=2", width=683)
    assert picked(browser) == 2
    assert browser.box("#details")["top"] >= browser.box("#list")["bottom"] and browser.box("#details")["width"] > 550
    assert browser.value("document.documentElement.scrollWidth") <= 683
    for width in (683, 1400):
        browser.resize(width, 800)
        browser.settle()
        name, cell = browser.box("#op-2 bdi"), browser.box("#op-2 .name")
        assert browser.text("#op-2 bdi") == LONG_NAME and name["left"] < cell["left"]
        assert name["right"] == pytest.approx(cell["right"], abs=1) and cell["width"] > 200
    assert browser.box("#details")["left"] >= browser.box("#list")["right"]


def test_a_chart_has_axes_and_its_worst_point_and_works_from_the_keyboard(browser, opened):
    report = opened("on_device")
    worst = min((x, node) for node, x in report["layer_sqnr"].items() if x is not None)
    ticks = browser.each("#error text", "[x.textContent, x.getBoundingClientRect().top]")
    from_the_top = [int(text[:-3]) for text, _ in sorted(ticks, key=lambda tick: tick[1]) if text.endswith(" dB")]
    assert from_the_top == sorted(from_the_top) and from_the_top[0] <= worst[0] < from_the_top[-1]
    assert "op number" in browser.texts("#error text") and "0 B" in browser.texts("#memory text")
    mark = browser.box("#error .worst")
    assert mark["top"] < browser.box("#error .bars")["top"] < mark["bottom"]  # the tallest bar has the most error
    for way in ("#error a", "#error .worst"):
        browser.click(way)
        assert report["ops"][picked(browser)]["node"] == worst[1]

    live = report["arena"]["live_bytes"]
    assert browser.text("#memory a").endswith(f"#{live.index(max(live))}")
    browser.each("#memory a", "x.focus()")
    browser.press("Tab", "Home", "ArrowRight")
    assert browser.texts("#memory .readout")[1].startswith(f"{live[1]} B at {report['ops'][1]['op']} #1")
    browser.press("Enter")
    assert picked(browser) == 1


def test_details_start_at_their_top_and_hover_differs_from_selection(browser, opened):
    opened("plain", "op=1", width=1000, height=400)
    assert browser.each("#details", "(x.scrollTop = 60, x.scrollTop)") == [60]
    browser.click("#op-2")
    assert browser.each("#details", "[x.scrollTop, x.scrollHeight > x.clientHeight]") == [[0, True]]
    browser.hover("#op-4")
    look = "[getComputedStyle(x).backgroundColor, getComputedStyle(x).outlineStyle]"
    idle, hovered, selected = (browser.each(f"#op-{i}", look)[0] for i in (0, 4, 2))
    assert idle != hovered and idle[0] == hovered[0] != selected[0]


@pytest.mark.parametrize("scheme", ["light", "dark"])
def test_all_text_has_enough_contrast(browser, opened, scheme):
    opened("on_device", "op=3", scheme=scheme)
    contrasts = browser.value(CONTRASTS)
    assert len(contrasts) > 100 and min(contrasts) >= 4.5


def test_names_stay_text(browser, opened):
    opened("with_markup", "op=0")
    assert browser.value("document.images.length") == 0 and browser.value("document.title") != "run"
    assert browser.texts(f"{ROWS} bdi") == [MARKUP, "odd `name"]
    assert MARKUP in browser.texts("#details code") and MARKUP in browser.texts("#ports code")


def test_precision_by_layer(browser, opened):
    opened("widened")
    browser.click("#precision a", "1 widened node")
    assert "SOFTMAX" in kinds(browser) and all("widened" in text for text in browser.texts(f"{ROWS} .remarks"))
    browser.click("#strips a", "int8")
    assert "TANH" in kinds(browser) and "SOFTMAX" not in kinds(browser)


def test_tiles(browser, opened):
    report = opened("tiled")
    first = next(i for i, op in enumerate(report["ops"]) if op["tile"])
    count = 1 + max(op["tile"]["number"] or 0 for op in report["ops"] if op["tile"])
    assert "They take the arena from" in browser.text("#tiles") and "dashed line is the arena" in browser.text(
        "#memory"
    )
    browser.click("#tiles a", "chain 1")
    assert {"tile 1", f"tile {count}", "joins tiles"} <= set(browser.texts(f"{ROWS} .remarks"))
    browser.press("Home")
    assert picked(browser) == first and f"1 of {count} in chain 1" in browser.text("#details")


def test_memories_dma_and_cycles(browser, opened):
    report = opened("with_memories")
    usage, nodes = report["usage"], report["usage"]["nodes"]
    assert all(
        sum(own[key] for own in nodes.values()) == usage[key] > 0 for key in ("cycles", "dma_cycles", "dma_bytes")
    )
    assert browser.texts("#memories code") == [memory["name"] for memory in usage["memories"]]
    assert f"in {usage['dma_commands']} commands" in browser.text("#memories")
    assert figures(browser)["Cycles"] == f"about {usage['cycles']:,}"
    assert "They take the sram from" in browser.text("#tiles") and not browser.texts("#memory .limit")
    assert 0 < browser.box("#cycles .parts")["height"] <= browser.box("#cycles .bars")["height"]
    browser.click("#cycles a")
    slowest, cycles = report["ops"][picked(browser)], usage["cycles"] - nodes["Conv `y`"]["cycles"]
    assert (slowest["op"], slowest["layer"]) == ("CONV_2D", "Conv `a`")
    assert f"Layer's cycles {cycles:,}" in browser.text("#details")


def test_each_signature_can_be_reached(browser, opened):
    opened("signatures", "signature=a_length_8")
    assert browser.text("h1") == "a.onnx, b.onnx → a.tflite" and "f32[8, 4]" in browser.text("#ports")
    browser.click("#signatures a", "b 3 ops")
    assert kinds(browser) == ["ABS", "EXP", "ADD"] and browser.value("location.hash") == "#signature=b"
    browser.change_address("location.hash = 'op=1'")
    assert picked(browser) == 1 and browser.text("#signatures [aria-current]") == "a_length_2 2 ops"


def test_a_branch_links_to_its_subgraphs_and_back(browser, opened):
    report = opened("branching", "filter=op:IF")
    assert "Pin them with --dim" in browser.text("#memory")
    browser.press("Home")
    caller = picked(browser)
    browser.click("#details dd a")
    assert report["ops"][picked(browser)]["subgraph"] == 1
    assert browser.texts("#details dd a")[0] == f"IF #{caller}"
