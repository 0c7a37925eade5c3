import pytest
import swift_user


@pytest.fixture(scope="session")
def swift_models(tmp_path_factory):
    swift_user.save_models(folder := tmp_path_factory.mktemp("models"))
    return folder


@pytest.fixture
def user(mbridge, swift_models, tmp_path, monkeypatch):
    (tmp_path / "Qwen").symlink_to(swift_models / "Qwen")
    monkeypatch.chdir(tmp_path)
    swift_user.write_rows("rows.jsonl", swift_user.questions(8))
    return swift_user.User(mbridge, tmp_path / "cache")
