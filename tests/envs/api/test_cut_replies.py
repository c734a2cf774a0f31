import pytest

from tests.harnesses import client_of, played, say


@pytest.mark.parametrize(("limit", "status"), [({"max_output_tokens": 500}, "incomplete"), ({}, "completed")])
def test_an_agent_is_told_that_its_reply_was_cut_off_below_its_own_limit(limit, status):
    def agent(llm):
        for text, expected in (
            ("cut", (status, "incomplete", "length")),
            ("whole", ("completed", "completed", "stop")),
        ):
            response = client_of(llm).responses.create(model=llm.model, input=text, **limit)
            assert (response.status, response.output[0].status, say(llm, text).choices[0].finish_reason) == expected
            assert bool(response.incomplete_details) == (text == "cut")

    assert len(played(agent, lambda prompt: "It is<|im_end|>" if "whole" in prompt else "It is").turns) == 4
