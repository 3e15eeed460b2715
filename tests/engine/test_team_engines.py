"""An elastic rank's engines, which share one copy of the weights."""

import torch

from reelq.engine.parallel.mesh import Mesh
from support.engines import load_engine, render


def test_a_teams_engine_has_the_very_layers_of_the_lone_one_and_leaves_it_as_it_was():
    engine = load_engine("random:tiny")
    team = engine.in_team(Mesh())
    lone_tower, team_tower = engine.model.generation, team.model.generation
    assert team_tower.blocks[0].attention is not lone_tower.blocks[0].attention
    for lone, twin in zip(lone_tower.modules(), team_tower.modules(), strict=True):
        assert twin is lone or not isinstance(lone, torch.nn.Linear)
    assert list(map(id, team_tower.parameters())) == list(map(id, lone_tower.parameters()))
    assert (render(team).frames == render(engine).frames).all()
    assert team.text.cache.bytes == 0 < engine.text.cache.bytes
