"""Build with: sphinx-build -W docs docs/_build"""

project = "scident"
extensions = ["myst_nb", "sphinx.ext.autodoc", "sphinx.ext.napoleon"]
exclude_patterns = ["_build", "jupyter_execute"]  # myst-nb writes the second beside the built site
myst_enable_extensions = ["dollarmath"]
myst_heading_anchors = 3
nb_execution_mode = "off"  # the tutorials hold their outputs: see tutorials/refresh.py
html_static_path = ["tutorials/outputs.css"]
html_css_files = ["outputs.css"]
autodoc_typehints = "description"
autodoc_typehints_description_target = "documented"
napoleon_use_ivar = True
napoleon_use_rtype = False
