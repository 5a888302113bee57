"""Questions about spaceflight transcriptomics, and the four verifiers that score answers to them.

The rows' format and the verifiers' names are those of BioRLHF, an open project that trains Mistral-7B
on such questions.
"""
