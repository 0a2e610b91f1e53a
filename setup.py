import re
from pathlib import Path

from setuptools import find_packages, setup

HERE = Path(__file__).parent

setup(
    name="ampshim",
    version=re.search(r'__version__ = "(.+)"', (HERE / "ampshim/__init__.py").read_text(encoding="utf-8"))[1],
    description="Run scripts written for apex.amp unchanged, correctly and fast, with any apex or none.",
    long_description=(HERE / "README.md").read_text(encoding="utf-8"),
    long_description_content_type="text/markdown",
    license="MIT",
    packages=[*find_packages(include=["ampshim", "ampshim.*"]), "ampshim._boot"],
    package_data={"ampshim": ["py.typed"]},
    zip_safe=False,
    python_requires=">=3.7",
    install_requires=["torch>=1.1", "wrapt>=1.16"],
    extras_require={
        "benchmarks": ["matplotlib", "numpy", "rich"],
        "test": ["expecttest", "numpy", "pytest", "pytest-xdist"],
    },
    entry_points={"console_scripts": ["ampshim = ampshim.cli:main"]},
    classifiers=[
        "Programming Language :: Python :: 3",
        "Topic :: Scientific/Engineering :: Artificial Intelligence",
        "Typing :: Typed",
    ],
)
