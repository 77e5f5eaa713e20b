from setuptools import Extension, setup

import dlbridge

setup(ext_modules=[Extension("softmax_c", ["softmax.c"], include_dirs=[dlbridge.get_include()])])
