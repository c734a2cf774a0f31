import pickle

from orchestrator.cluster.histories import Abridged, Histories, abridged, restored
from orchestrator.core.sampling import ChatRequest, History
from tests.support import chat_with, load_model


def test_a_turn_sends_only_its_own_tokens_and_a_forgotten_history_is_asked_for(tiny):
    model, histories, history, sizes = chat_with(load_model(tiny())), Histories(), History(), []
    for _ in range(12):
        request = ChatRequest(text="colour", history=history, choices=("red",))
        sent = [abridged(request)]
        assert histories.expand(sent) == [request]
        (reply,) = model.chat([request])
        answered = histories.abridge(reply, request)
        assert restored(answered, request) == reply
        sizes.append(len(pickle.dumps((sent, answered))))
        history = request.history_after(reply)
    assert max(sizes[1:]) - min(sizes[1:]) <= 1  # a larger offset takes a byte more
    histories.clear()
    assert histories.expand(sent) is None
    assert histories.expand([Abridged(request)]) == [request]
