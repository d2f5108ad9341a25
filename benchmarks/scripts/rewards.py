"""A reward that differs between almost any two answers, so that every sample is trained on."""

import re


def digits(completion):
    return len(re.findall(r"\d", completion))
