import compare
import pytest
import store
from screens import SCREENS, Screen
from support import SHORT_RUN


# All but the first come from the peers' trainer.
@pytest.mark.slow
@pytest.mark.filterwarnings(
    f"ignore:{SHORT_RUN}",
    "ignore:.*LeafSpec",
    "ignore:The number of training batches",
    "ignore:.*does not have many workers",
)
def test_a_comparison_writes_its_table_and_resumes(screen, tmp_path, monkeypatch):
    monkeypatch.setattr(store, "RESULTS", tmp_path)
    monkeypatch.setitem(SCREENS, "tiny", Screen(lambda: screen, n_latent=3, cluster_key="programme"))
    for name in "VAE", "ContrastiveVI":
        monkeypatch.setitem(compare.PEERS[name].keywords, "steps", 8)
    models = ["VAE", "ContrastiveVI", "SO-cVAE"]
    compare.compare("tiny", models, 1)
    table = (tmp_path / "tiny.md").read_text(encoding="utf-8")
    assert table.startswith("| model | ARI | NMI | ASW | cMCC-P | cMCC-S |")
    assert [line.split()[1] for line in table.splitlines()[2:]] == models

    monkeypatch.setattr(compare, "fit", lambda *_: pytest.fail("fitted again"))
    compare.compare("tiny", models, 1)
    assert (tmp_path / "tiny.md").read_text(encoding="utf-8") == table
