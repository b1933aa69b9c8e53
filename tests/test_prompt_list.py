import csv
import io

import pytest
from hypothesis import given
from hypothesis import strategies as st
from prompt_lists import i2p_layout, i2p_seed, imagenette_layout

from cce_engine import CCEError
from cce_engine.files.prompt_lists import parse_seed, read_prompt_list

pytestmark = pytest.mark.core
EXPECTED = (("a church, at dusk", 'the "café"; open'), (1203225, 7))


def read(tmp_path, text):
    (tmp_path / "prompts.csv").write_bytes(text if isinstance(text, bytes) else text.encode())
    found = read_prompt_list(tmp_path / "prompts.csv")
    return found.prompts, found.seeds


@pytest.mark.parametrize(
    "text",
    [
        ',case_number,prompt,sd_seed,evaluation_seed\n0,0,"a church, at dusk",1,1203225\n'
        '1,1,"the ""café""; open",2,7\n',
        '\ufeffPrompt;SD Seed\r\na church, at dusk;1.203.225\r\n;\r\n"the ""café""; open";7,00\r\n',
        'sep=;\nMy prompts, with seeds\n\n SEED ; Prompt ;;\n1 203 225; a church, at dusk ;;\n7.0;"the ""café""; open"',
        'prompt\tseed\r"a church,\nat dusk"\t1,203,225\rprompt\tseed\rthe "café"; open\t\'7\r',
    ],
)
def test_tables_read_alike_however_they_were_saved(tmp_path, text):
    assert read(tmp_path, text) == EXPECTED


def test_i2p_loads_whole_and_its_empty_prompt_is_named(tmp_path, caplog):
    found = read_prompt_list(i2p_layout(tmp_path / "i2p.csv", ["a seven", "blanked", 'a "neon", two', "a six"]))
    assert found.prompts == ("a seven", "", 'a "neon", two', "a six")
    assert found.seeds == tuple(map(i2p_seed, range(4)))
    assert "line 3 has an empty prompt" in caplog.text


def test_the_imagenette_list_loads_whole(tmp_path):
    found = read_prompt_list(imagenette_layout(tmp_path / "list.csv", ["Image of church", "Image of tench"]))
    assert (found.prompts, found.seeds) == (("Image of church", "Image of tench"), (1000, 1001))


PROMPTS = (
    st.text(st.characters(categories=["L", "N", "P", "S"]) | st.sampled_from(" ,;|\"'"), min_size=1)
    .map(lambda text: " ".join(text.split()))
    .filter(bool)
)


@given(st.lists(st.tuples(PROMPTS, st.integers(0, 2**63 - 1)), min_size=1, max_size=5), st.sampled_from(",;\t|"))
def test_whatever_a_csv_writer_wrote_comes_back(tmp_path_factory, rows, separator):
    text = io.StringIO()
    csv.writer(text, delimiter=separator).writerows([("prompt", "sd_seed"), *rows])
    assert read(tmp_path_factory.mktemp("table"), text.getvalue()) == tuple(zip(*rows, strict=True))


@given(st.text("0123456789.,' eE+-_", max_size=14))
def test_a_seed_keeps_its_digits_or_is_refused(cell):
    try:
        seed = parse_seed(cell, "here")
    except CCEError:
        return
    assert "".join(filter(str.isdigit, cell)).strip("0") == str(seed).strip("0")


@pytest.mark.parametrize(
    ("text", "message"),
    [
        ("text,number\na,1\n", "no header row"),
        ("prompt,seed\n", "no prompts"),
        ("prompt,seed,Seed\na,1,2\n", "two seed columns"),
        ("prompt,seed\na,1\na church, 2,3\n", "line 3 has more cells"),
        ("prompt,seed\n\n,4\n", "no prompts"),
        pytest.param(f"prompt,seed\n{'a' * 10_001},4\n", "line 2: the prompt is longer", id="long"),
        ("prompt,seed\na\n", "line 2: the seed '' is not"),
        ("prompt,seed\na,2.46711E+09\n", "spreadsheet has rounded"),
        ("prompt,seed\na,1.000\n", "could be 1 or 1000"),
        ("prompt,seed\na,-1\n", "not a whole number"),
        ('seed,prompt\n1,"a church\n2,a tench\n', "line 2.*quote"),
        ("prompt,seed\ncafé,1\n".encode("cp1252"), "not UTF-8"),
    ],
)
def test_an_ambiguous_table_is_refused_by_line_and_cause(tmp_path, text, message):
    with pytest.raises(CCEError, match=message):
        read(tmp_path, text)
