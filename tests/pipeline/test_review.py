import torch

from avgtasks import Recipe
from avgtasks.pipeline.discover import discover, validate
from avgtasks.pipeline.session import Session
from avgtasks.recipe.stage_config import AverageConfig


def test_a_plan_warns_of_other_starts_and_classes_from_a_small_sample(proxied_team, proxy):
    team = proxied_team
    run_id = team.start()
    for seed, classes in enumerate((["cat", "dog"], ["kitten", "dog"])):
        torch.manual_seed(seed)
        state = {f"{layer}.weight": torch.randn(512, 512) for layer in range(8)}
        team.log(run_id, f"epoch_{seed}.pt", {"model": state, "classes": classes})
    team.client.set_terminated(run_id)
    proxy.log.clear()
    with Session() as session:
        recipe = Recipe.from_yaml(team.recipe(run_id, select={"last": 2}))
        selection = discover(session, recipe.source.settings, AverageConfig.of(recipe).settings)
        requests, downloaded = len(proxy.log), proxy.downloaded()
        notices = " ".join(validate(session, AverageConfig.of(recipe), selection).notices)
    assert "epoch_0.pt looks independently initialised" in notices
    assert "id 0 is 'cat' instead of 'kitten'" in notices
    assert len(proxy.log) - requests <= 2 * 8
    assert proxy.downloaded() - downloaded < 2 * 4 * 2**17 + 1000
