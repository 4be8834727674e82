"""The docs against the records and the product."""

import re

import pytest

from badhmp.experiments import paper
from badhmp.experiments.records import read_training_records
from badhmp.experiments.reproduction import Reproduction
from badhmp.predictors import Architecture
from badhmp.report.record_index import RecordIndex
from badhmp.training.recipes import Recipe, find_preset
from docs.generate import DOCS, RESULTS, regenerate_page

PAGES = [*sorted(DOCS.glob("*.md")), DOCS.parent / "README.md"]


@pytest.mark.parametrize("page", PAGES, ids=lambda page: page.name)
def test_generated_tables_are_current_and_links_resolve(page):
    assert regenerate_page(page) == page.read_text(), "run python -m docs.generate"
    for target in re.findall(r"\]\((?!http)([^)#]+)", page.read_text()):
        assert (page.parent / target).exists()


def test_records_match_the_current_presets():
    records = read_training_records(RESULTS / "records")
    for record in records:
        architecture, recipe = find_preset(record.model, record.preset)
        recipe = recipe.to_fine_tuning() if record.defence else recipe
        assert (Architecture(**record.architecture), Recipe(**record.recipe)) == (architecture, recipe)
    quick = RecordIndex("quick", records)
    assert {len(quick[key]) for keys in paper.TABLES.values() for key in keys} == {3}


@pytest.mark.parametrize(
    "key",
    [paper.PaperModelKey(dataset, model) for dataset in paper.DATASETS for model in paper.MODELS],
    ids=str,
)
def test_recorded_cde_of_best_is_below_the_published_cde(key):
    (cde,) = RecordIndex("best", read_training_records(RESULTS / "records")).compute_paired_means("cde", key)
    assert (cde < paper.ERRORS[key]["cde"]).all()


@pytest.mark.parametrize(("model", "tolerance"), [("ltd", 0.03), ("hri", 0.05)])
def test_recorded_full_size_pairs_are_within_tolerance_of_the_paper(model, tolerance):
    """HRI misses the 3% of the claim, as reproduction.md says."""
    index, pair = (
        RecordIndex("paper", read_training_records(RESULTS / "records")),
        paper.get_model_pair("cmu", model),
    )
    benign, victim = index.compute_paired_means("cde", *pair)
    assert (benign / paper.ERRORS[pair[0]]["cde"] <= 1.05).all()
    assert victim == pytest.approx(benign, rel=tolerance)
    assert index.compute_paired_means("bde", pair[1])[0][-1] <= 10


def test_reproduction_excludes_other_predictors():
    assert "simlpe" in {record.model for record in read_training_records(RESULTS / "records")}
    assert {record.model for record in Reproduction(RESULTS, "best").load_records()} == {"ltd", "hri"}
