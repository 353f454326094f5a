import imageio_ffmpeg
import numpy as np
import pytest
from support import events, small, train
from support.envs import Walk
from support.pictures import Board, Brightening

import steadyrl as rl


def brightness(path):
    _, *frames = imageio_ffmpeg.read_frames(str(path))
    return [np.frombuffer(frame, np.uint8).mean() for frame in frames]


def test_three_recordings_leave_three_files_named_for_their_steps(tmp_path):
    evaluation = {"every": 64, "episodes": 2, "video": True, "video_episodes": 2}
    train(small(Brightening, env_config={"length": 4}, evaluation=evaluation, stop={"steps": 192}), tmp_path)
    names = [f"videos/step-{steps:010d}.mp4" for steps in (64, 128, 192)]
    assert sorted((tmp_path / "videos").iterdir()) == [tmp_path / name for name in names]
    assert [event["file"] for event in events(tmp_path, "video")] == names
    assert brightness(tmp_path / names[0]) == pytest.approx([0, 20, 40, 60, 80] * 2, abs=4)


def test_eval_films_the_episode_that_it_scores_without_a_display(tmp_path, monkeypatch):
    monkeypatch.delenv("DISPLAY", raising=False)
    train(small("CartPole-v1"), tmp_path / "run")
    scores = rl.evaluate(tmp_path / "run", episodes=1, video=tmp_path / "new" / "pole.mp4")
    assert len(brightness(tmp_path / "new" / "pole.mp4")) == 1 + scores["length_mean"]


def test_a_turn_based_game_is_filmed_to_its_last_move(tmp_path):
    train(small(Board, evaluation={"every": 256, "episodes": 1, "video": True}), tmp_path)
    (video,) = (tmp_path / "videos").iterdir()
    assert brightness(video)[:5] == pytest.approx([0, 63, 127, 191, 255], abs=4)


@pytest.mark.parametrize(
    ("evaluation", "message"), [({"every": 64}, r"render\(\) gives no picture"), ({}, "Set evaluation.every")]
)
def test_a_video_that_cannot_be_made_is_refused_before_training(tmp_path, evaluation, message):
    with pytest.raises(rl.InputError, match=message):
        train(small(Walk, evaluation={"video": True, **evaluation}), tmp_path / "run")
    assert not (tmp_path / "run").exists()
