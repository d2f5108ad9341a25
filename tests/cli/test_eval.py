from afinar.cli import eval as eval_command
from afinar.evaluation.questions import Question
from afinar.evaluation.reports import EvaluateReport, ModelResult


def test_a_long_answer_keeps_to_its_column_on_a_terminal(monkeypatch, capsys):
    result = ModelResult("base", 0, [], ["word " * 8])
    monkeypatch.setattr(eval_command, "line_width", lambda: 42)
    eval_command.render(EvaluateReport([result], None, [Question("Well?", "Yes")], []))
    assert capsys.readouterr().out.splitlines()[-4:] == [
        "> Well?",
        "  expected  Yes",
        "  base      word word word word word word",
        "            word word",
    ]
