from hpcwdl.readers.validation import ListOf, MapOf, RecordOf, Validator


class Collecting(Validator):
    def __init__(self):
        self.faults = []

    def field_name(self, key, value):
        return key.lower()

    def explain_shape(self, value, shape, path):
        return f"no {type(shape).__name__}"

    def report(self, path, problem):
        self.faults.append((path, problem))

    def report_unknown(self, path, name, value, record):
        self.report(path, f"{name} is none of {', '.join(record.fields)}")


def positive(value):
    if int(value) < 1:
        raise ValueError("too small")
    return int(value)


def ordered(span):
    if span["low"] > span.get("high", span["low"]):
        raise ValueError("low is above high")


SPAN = RecordOf({"low": positive, "high": positive}, required=("low",), ignored=("note",), check=ordered)
SHAPE = RecordOf({"spans": ListOf(SPAN), "counts": MapOf(positive, str.upper), "sizes": ListOf(positive)})


def read(document):
    validator = Collecting()
    return validator.read(document, SHAPE), validator.faults


def test_values_and_names_are_converted_and_nulls_left_out():
    document = {"Spans": [{"low": "1", "high": None, "note": []}], "counts": {"a": "2", "b": None}}
    assert read(document) == ({"spans": [{"low": 1}], "counts": {"A": 2}}, [])


def test_every_fault_is_named_by_the_keys_as_written():
    spans = [{"high": 1}, {"low": 2, "high": 1}, {"low": 1, "LOW": 1, "Hi": 1}, 7]
    assert read({"Spans": spans, "counts": {"a": 0}, "sizes": {}})[1] == [
        (("Spans", 0), "needs low"),
        (("Spans", 1), "low is above high"),
        (("Spans", 2, "LOW"), "repeats low in another spelling; keep one"),
        (("Spans", 2, "Hi"), "hi is none of low, high"),
        (("Spans", 3), "no RecordOf"),
        (("counts", "a"), "too small"),
        (("sizes",), "no ListOf"),
    ]
