# SPDX-License-Identifier: GPL-2.0
"""The layer lint, on small source trees."""

import itertools
from pathlib import Path

import pytest

from lab import layers

ALLOWED = {
    ("verbs", "kverbs"),
    ("verbs", "eth"),
    ("verbs", "rnic"),
    ("verbs", "common"),
    ("kverbs", "rnic"),
    ("kverbs", "common"),
    ("eth", "common"),
    ("rnic", "common"),
}
VERBS, ROOT = "layer `verbs`", "the crate root"

# A file, its source, and what it must not import.
WRONG = {
    "use": ("rnic/qp.rs", "use crate::verbs::Qp;", VERBS),
    "whole-layer": ("rnic/qp.rs", "use crate::verbs;", VERBS),
    "root-module": ("rnic.rs", "pub(crate) use crate::verbs::Qp;", VERBS),
    "group": ("rnic/qp.rs", "use crate::{common::Ring, verbs::{Qp}};", VERBS),
    "after-group": ("rnic/qp.rs", "use crate::{common::{a::{A as B}, C,}, verbs::Qp};", VERBS),
    "outer-group": ("rnic/qp.rs", "use {kernel::prelude::*, crate::verbs::Qp};", VERBS),
    "renamed": ("rnic/qp.rs", "use crate::verbs as common;", VERBS),
    "inline": ("rnic/qp.rs", "fn f() { crate::verbs::qp::create::<u8>(); }", VERBS),
    "generic": ("rnic/qp.rs", "type T = crate::common::Ring::<crate::verbs::Qp>;", VERBS),
    "spaced": ("rnic/qp.rs", "use crate /* */ :: r#verbs :: Qp;", VERBS),
    "macro": ("rnic/qp.rs", "macro_rules! m { () => { $crate::verbs::f() }; }", VERBS),
    "glob": ("rnic/qp.rs", "use crate::verbs::*;", VERBS),
    "super": ("rnic.rs", "use super::verbs::Qp;", VERBS),
    "super-chain": ("rnic/qp/table.rs", "use super::super::super::verbs::Qp;", VERBS),
    "super-in-group": ("rnic/qp.rs", "use super::{Adapter, super::verbs::Qp};", VERBS),
    "self-super": ("rnic.rs", "use self::super::verbs::Qp;", VERBS),
    "mod-rs": ("rnic/qp/mod.rs", "use super::super::verbs::Qp;", VERBS),
    "in-inline-module": ("rnic.rs", "mod a { use super::super::verbs::Qp; }", VERBS),
    "after-inline-module": ("rnic.rs", "mod a { fn f() {} } use super::verbs::Qp;", VERBS),
    "after-module-file": ("rnic.rs", "mod a; fn f() { super::verbs::f() }", VERBS),
    "after-quote": ("rnic.rs", """const C: char = '"'; use crate::verbs::Qp; // " """, VERBS),
    "after-slashes": ("rnic.rs", 'const S: &str = "//"; use crate::verbs::Qp;', VERBS),
    "after-raw-string": ("rnic.rs", r'const S: &str = r"\"; use crate::verbs::Qp; // "', VERBS),
    "between-lifetimes": ("rnic.rs", "fn f<'a>(qp: crate::verbs::Qp<'a>) {}", VERBS),
    "root-item": ("verbs/qp.rs", "use crate::Mana;", ROOT),
    "root-item-in-group": ("verbs/qp.rs", "use crate::{rnic::Qp, Mana};", ROOT),
    "root-item-by-super": ("verbs.rs", "fn f(mana: &super::Mana) {}", ROOT),
    "root-glob": ("verbs/qp.rs", "use crate::*;", ROOT),
    "root-glob-by-super": ("verbs.rs", "use super::*;", ROOT),
    "root-renamed": ("verbs/qp.rs", "use crate as top;", ROOT),
    "root-renamed-in-group": ("verbs/qp.rs", "use crate::{self as top};", ROOT),
    "root-as-extern-crate": ("verbs/qp.rs", "extern crate self as top;", ROOT),
}

RIGHT = {
    "crate-root": ("lib.rs", "use crate::{verbs::Qp, common::*, Mana};"),
    "own-layer": ("rnic/qp.rs", "use crate::rnic::{self, Adapter}; use self::table::*;"),
    "lower-layer": ("rnic/qp.rs", "use crate::{common::{self, verbs::Qp}, rnic::Adapter};"),
    "super": ("rnic/qp/table.rs", "use super::{super::verbs::Qp, *};"),
    "super-to-lower-layer": ("rnic/qp.rs", "use super::super::common::Ring;"),
    "inline-module": ("rnic.rs", "mod tests { fn f() {} use super::*; }"),
    "other-crate": ("rnic.rs", "extern crate rdma; use rdma::verbs::Qp;"),
    "visibility": ("rnic.rs", "pub(crate) struct A(pub(super) u8, pub(in crate) u8);"),
    "method": ("rnic.rs", "fn f(&self) -> u8 { self.verbs }"),
    "line-comment": ("rnic.rs", "//! [`crate::verbs`]\n/// [`crate::Mana`]\n// super::*"),
    "block-comment": ("rnic.rs", "/* a /* b */\nuse crate::verbs::Qp; */"),
    "string": ("rnic.rs", r'const S: &CStr = c"\" crate::verbs::Qp";'),
    "raw-string": ("rnic.rs", 'const S: &str = r#"" crate::verbs::Qp"#;'),
    "brace-character": ("rnic.rs", r"mod a { const C: [char; 2] = ['\'', '}']; use super::*; }"),
}


@pytest.fixture
def lint(tmp_path: Path):
    def run(file: str, source: str = "", table: layers.Table = layers.LAYERS) -> list[str]:
        path = tmp_path / "src" / file
        path.parent.mkdir(parents=True)
        path.write_text(source)
        return layers.problems(tmp_path / "src", table)

    return run


@pytest.mark.parametrize(("layer", "target"), [*itertools.permutations(layers.LAYERS, 2)])
def test_each_pair_of_layers(lint, layer, target):
    problems = lint(f"{layer}/qp.rs", f"use crate::{target}::Item;")
    assert len(problems) == (0 if (layer, target) in ALLOWED else 1)


@pytest.mark.parametrize("case", WRONG)
def test_wrong_import_fails(lint, case):
    file, source, culprit = WRONG[case]
    (problem,) = lint(file, source)
    assert problem.startswith(f"src/{file}:1: ")
    assert f" imports {culprit} " in problem


@pytest.mark.parametrize("case", RIGHT)
def test_right_import_passes(lint, case):
    assert lint(*RIGHT[case]) == []


def test_message_names_the_line_both_layers_and_what_is_allowed(lint):
    source = '/*\n*/\nconst S: &str = "\n";\nuse crate::{\n    rnic::Qp,\n    eth::Vport,\n};\n'
    assert lint("kverbs/cq.rs", source) == [
        "src/kverbs/cq.rs:7: layer `kverbs` imports layer `eth` (crate::eth::Vport). "
        "`kverbs` may import: rnic, common"
    ]


@pytest.mark.parametrize("file", ["device.rs", "qp/table.rs", "lib/qp.rs", "rnic.c", "rnic"])
def test_file_outside_the_layers_fails(lint, file):
    (problem,) = lint(file)
    assert problem.startswith(f"src/{Path(file).parts[0]}: not in a layer")


def test_circle_in_the_table_fails(lint):
    (problem,) = lint("lib.rs", table={"a": ["b"], "b": ["c"], "c": ["a"]})
    assert problem.endswith("has a circle: a -> b -> c -> a")


def test_unknown_layer_in_the_table_fails(lint):
    (problem,) = lint("lib.rs", table={"a": ["b"]})
    assert problem.endswith("`a` may import `b`, which is not a layer")
