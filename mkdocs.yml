# `make docs` builds the site. Every page of docs/ is in its navigation.
site_name: steadyrl
theme: {name: readthedocs, highlightjs: false}
use_directory_urls: false
