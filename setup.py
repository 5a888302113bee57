"""Package layout. Everything else is in pyproject.toml.

`kernels/` ships as `minirlhf.kernels`. It has no `__init__.py`, which would hide Hugging Face's
package of the same name, so it has to be listed by hand. So has `slurm/`, the sbatch templates.
"""

from setuptools import find_namespace_packages, find_packages, setup

kernels = ["minirlhf.kernels"] + [
    f"minirlhf.kernels.{name}" for name in find_namespace_packages("kernels", exclude=["*__pycache__"])
]
native = ["*.cc", "*.cpp", "*.h"]

setup(
    packages=[
        *find_packages(include=["minirlhf", "minirlhf.*"]),
        *kernels,
        "minirlhf.slurm.templates",
    ],
    package_dir={
        "minirlhf": "minirlhf",
        "minirlhf.kernels": "kernels",
        "minirlhf.slurm.templates": "slurm",
    },
    package_data={"": ["py.typed", "*.yaml", "*.csv", *native, "*.html", "*.css", "*.sbatch", "*.sh"]},
)
