import pytest
from compatibility.side_by_side import differences, models
from compatibility.side_by_side.harness import compare, matches, start_pair


@pytest.fixture(scope="session")
def common_repository(tmp_path_factory):
    return models.write_repository(tmp_path_factory.mktemp("repository"))


@pytest.fixture(scope="session")
def servers(common_repository):
    with start_pair(common_repository, *models.FLAGS, despina=["--allow-client-shm=true"]) as pair:
        yield pair


@pytest.fixture
def both(servers, subtests):
    """Asks both servers and compares, as a subtest, so that one difference hides no other. Returns Despina's answer.

    `status` is what Despina must answer, so that a mistake in the request cannot pass as two equal refusals.
    `view` keeps the part of a body that is compared.
    """

    def ask(request, status, differs=None, view=None):
        theirs, ours = answers = [request(server) for server in servers]
        for answer in answers:
            if view and "body" in answer:
                answer["body"] = view(answer["body"])
        for usual in differences.HEADERS:
            if usual is not differs and matches(usual.triton, theirs) and matches(usual.despina, ours):
                for header in usual.triton:
                    theirs.pop(header, None), ours.pop(header, None)
        with subtests.test(repr(request)[:300]):
            compare(theirs, ours, differs)
            assert ours["status"] == status, ours
        return ours

    return ask
