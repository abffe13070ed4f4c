import lzma
import re

import numpy as np
import pytest

from energy_models.data import sudoku
from energy_models.data.sudoku_files import read_puzzles
from energy_models.errors import InputError
from tests.data.symmetries import shuffled

PUZZLES, SOLUTIONS = sudoku.generate(40, seed=1)
P, Q, S, T = ("".join(map(str, grid)) for grid in (*PUZZLES[:2], *SOLUTIONS[:2]))
PEERS = [
    [j for j in range(81) if j // 9 == i // 9 or j % 9 == i % 9 or (j // 27, j % 9 // 3) == (i // 27, i % 9 // 3)]
    for i in range(81)
]


def count_solutions(grid):
    """By exhaustive search, which shares nothing with the generator."""
    options = [(set(range(1, 10)) - {grid[j] for j in PEERS[i]}, i) for i in range(81) if not grid[i]]
    if not options:
        return 1
    digits, cell = min(options, key=lambda option: len(option[0]))
    return sum(count_solutions([*grid[:cell], digit, *grid[cell + 1 :]]) for digit in digits)


def block(grid, between="", blank="0"):
    return "".join(between.join(grid[at : at + 9]).replace("0", blank) + "\n" for at in range(0, 81, 9))


def boxed(grid):
    rows = [f"| {row[:5]} | {row[6:11]} | {row[12:]} |\n" for row in block(grid, " ", ".").splitlines()]
    return "+-------+-------+-------+\n".join(["", *("".join(rows[at : at + 3]) for at in (0, 3, 6)), ""])


@pytest.fixture
def read(tmp_path):
    def from_text(text):
        (tmp_path / "puzzles.txt").write_text(text, encoding="utf-8")
        return read_puzzles(tmp_path / "puzzles.txt")

    return from_text


def test_generated_puzzles_have_31_to_42_givens_and_one_solution():
    givens = np.count_nonzero(PUZZLES, axis=1)
    assert 31 <= givens.min() < 34 < 40 < givens.max() <= 42
    assert sudoku.solves(SOLUTIONS, PUZZLES).all()
    assert [count_solutions(puzzle) for puzzle in PUZZLES.tolist()] == [1] * 40
    assert count_solutions(np.where(SOLUTIONS[0] > 2, SOLUTIONS[0], 0).tolist()) > 1


def test_the_seed_alone_decides_the_puzzles():
    np.testing.assert_array_equal(sudoku.generate(40, seed=1), (PUZZLES, SOLUTIONS))
    assert sudoku.solution_groups(np.concatenate([SOLUTIONS, sudoku.generate(40, seed=2)[1]])).max() == 79


def test_an_answer_must_be_full_keep_the_givens_and_obey_every_kind_of_unit():
    latin_square = (np.add.outer(np.arange(9), np.arange(9)).ravel() % 9 + 1).astype(np.uint8)
    wrong = np.stack([PUZZLES[0], latin_square, SOLUTIONS[0, [1, 0, *range(2, 81)]]])
    assert not sudoku.solves(wrong, 0 * wrong).any()
    assert sudoku.solves(SOLUTIONS[:2], PUZZLES[[0, 0]]).tolist() == [True, False]


def test_renaming_digits_keeps_a_solution_in_its_group(rng):
    renamed = np.array([0, *rng.permutation(9) + 1], np.uint8)[SOLUTIONS]
    groups = sudoku.solution_groups(np.concatenate([SOLUTIONS, renamed]))
    assert groups[:40].tolist() == groups[40:].tolist()
    assert len(set(groups)) == 40


@pytest.mark.parametrize(
    "text",
    [
        f"{P}\n{Q}",
        f"\ufeff# easy ones, such as {S}\r\n\r\n{P.replace('0', '.')}  \r\n{Q.replace('0', '.').replace('...', '…')}",
        f"000015097123 {P}  8.3\n00001fa0b3c1 {Q}  9.0\n",
        f"#1: {P}\n#2: {Q}\n",
        f'Puzzles of 2024\nid;quiz;level\n1;"{P}";easy\n;;\n2;"\'{Q}";hard\nTotal: 2\n',
        f"{','.join(P)}\n{block(Q).replace(chr(10), ' ')}\n",
        f"Grid 01\n{block(P)}Grid 02\n{block(Q)}",
        block(P) + block(Q, " ", "."),
        f"{boxed(P)}\n{boxed(Q)}",
        f"{block(P, ',', '')},,,,,,,,\n{block(Q, chr(9), '')}",
        f"{block(P)[:20]}  \n{block(P)[20:]}{Q}\n",
        (block(P, ";", "") + block(Q, ";")).replace("\n", ";\n"),
    ],
    ids=[
        "lines",
        "dots",
        "fields",
        "numbered",
        "semicolons",
        "cells",
        "titled",
        "blocks",
        "boxed",
        "sheets",
        "mixed",
        "trailing",
    ],
)
def test_layouts_without_solutions(text, read):
    found = read(text)
    np.testing.assert_array_equal(found.puzzles, PUZZLES[:2])
    assert not found.solutions.any()


@pytest.mark.parametrize(
    "text", [f"quiz,solution\n{P},{S}\n{Q},{T}\n", f"\n7\t{S}\t{P}\t0.5\n8\t{T}\t{Q}\t1\n"], ids=["csv", "reversed"]
)
def test_layouts_with_solutions(text, read):
    puzzles, solutions, lines = read(text)
    np.testing.assert_array_equal((puzzles, solutions), (PUZZLES[:2], SOLUTIONS[:2]))
    assert lines == [2, 3]


def test_a_spreadsheets_empty_row_can_be_a_row_of_blanks(read):
    grid = "0" * 9 + P[9:]
    assert ["".join(map(str, found)) for found in read(block(grid, ",", "")).puzzles] == [grid]


MISTAKES = {
    "line 2: has 80 cells": f"{P}\n{Q[:80]}\n",
    "line 2: has 12 cells": f"{P}\nsecond,{Q[:12]}\n",
    "line 1: has 82 cells": f"{P}0,{S}\n",
    "line 2: has 20 cells": f"{P},{S}\n{Q[:20]},{T}\n",
    "line 1: 'o' is no cell": f"{P[:40]}o{P[41:]}\n",
    "line 2: 'b' is no cell": f"{P}\n{re.sub('0', 'b', Q)}\n{P}\n",
    "line 2: 'X' is no cell": f"{P}\n{re.sub('0', 'X', Q)[:80]}\n",
    "line 3: has 8 cells": block(P)[:20] + block(P)[21:],
    "line 11: the block here": f"{block(P)}\n{block(Q)[10:]}",
    "line 1: the block here": f"{block(P)[10:]}\n{block(Q)}{Q[:9]}\n",
    "line 2: is contradictory, as row 1 has more than one 5": f"{P}\n{'505'.ljust(81, '0')}\n",
    "line 1: is contradictory, as box 1 has more than one 7": block("70000000007".ljust(81, "0")),
    "line 1: the second grid is not a solution": f"{P},{T}\n",
    "line 1: has 3 grids": f"{P},{S},{S}\n",
    "line 2: a spreadsheet has turned": f"quiz,solution\n4.3002E+78,{S}\n",
    "line 1: a spreadsheet has turned": f'{P},"{int(S):,}"\n',
    "holds no puzzle": "quiz,solution\n",
}


@pytest.mark.parametrize("message", MISTAKES)
def test_mistakes_name_their_line(message, read):
    with pytest.raises(InputError, match=message):
        read(MISTAKES[message])


@pytest.mark.parametrize("blank", "xX*_?-")
def test_other_blanks_keep_the_answers_in_line(blank, read):
    other = Q.replace("0", blank)
    forms = [other, f"{other},{T}", f"easy {other} 3.5", *[" ".join(other), block(other)] * (blank != "-")]
    for form in forms:
        found = read(f"{blank * 9 * (blank in '*-')}\n{P}\n{form}\n{P}\n")
        np.testing.assert_array_equal(found.puzzles, PUZZLES[[0, 1, 0]])


def test_no_symmetry_changes_the_invariant_and_other_grids_have_another(rng):
    assert len(set(sudoku.invariants(SOLUTIONS))) == len(SOLUTIONS)
    for _ in range(10):
        np.testing.assert_array_equal(sudoku.invariants(shuffled(SOLUTIONS, rng)), sudoku.invariants(SOLUTIONS))


def test_a_compressed_file(tmp_path):
    (tmp_path / "puzzles.csv.xz").write_bytes(lzma.compress(f"{P},{S}\n".encode()))
    np.testing.assert_array_equal(read_puzzles(tmp_path / "puzzles.csv.xz").solutions, SOLUTIONS[:1])


@pytest.mark.slow
def test_the_public_puzzles(real_data):
    puzzles, solutions, _ = read_puzzles(real_data / "sudoku/rrn-valid.csv.xz")
    assert (len(puzzles), sudoku.solution_groups(solutions, symmetric=False).max() + 1) == (18_000, 1000)
    assert sudoku.solution_groups(solutions).max() + 1 == 999  # a search of all symmetries maps one grid onto another
    assert sudoku.solves(sudoku.fill_forced(puzzles), puzzles).mean() == pytest.approx(0.884, abs=5e-4)
    assert len(read_puzzles(real_data / "sudoku/top95.txt").puzzles) == 95
    assert len(read_puzzles(real_data / "sudoku/exchange-diabolical-10k.txt.xz").puzzles) == 10_000
