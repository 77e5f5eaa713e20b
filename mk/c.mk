PREFIX ?= /usr/local

.PHONY: c-library install test-c
SUITES += $(call if_installed,$(CXX) cmake pkg-config valgrind,test-c)

C_BUILD := $(BUILD)/c
C_STATIC_LIBS := $(C_BUILD)/static-libs
C_VERSION := $(shell sed -n 's/^version = "\(.*\)"/\1/p' Cargo.toml)
# As in Cargo, a minor release may break compatibility before 1.0.
C_ABI := $(if $(filter 0.%,$(C_VERSION)),$(basename $(C_VERSION)),$(basename $(basename $(C_VERSION))))

# The library is never unloaded, since its threads and its exports' deleters can outlive a dlclose.
$(C_STATIC_LIBS): $(SOURCES)
	cargo rustc --release --locked --lib --features capi --crate-type cdylib,staticlib \
		--target-dir $(C_BUILD) -- --print native-static-libs=$@ \
		-C link-arg=-Wl,-soname,libdlbridge.so.$(C_ABI),-z,nodelete
	touch $@

c-library: $(C_STATIC_LIBS) ## The shared and the static C library

C_PREFIX = $(if $(filter /%,$(firstword $(PREFIX))),,$(CURDIR)/)$(PREFIX)
C_ROOT = $(DESTDIR)$(C_PREFIX)
# $(1) is a template in packaging, and $(2) its folder under lib.
c_configure = sed -e 's|@PREFIX@|$(subst |,\|,$(subst &,\&,$(C_PREFIX)))|' \
	-e 's|@VERSION@|$(C_VERSION)|' -e 's|@ABI@|$(C_ABI)|' -e "s|@STATIC_LIBS@|$$(cat $(C_STATIC_LIBS))|" \
	packaging/$(1).in | install -m 644 /dev/stdin "$(C_ROOT)/lib/$(2)/$(1)"

install: c-library ## Installs the C library, its headers and its pkg-config and CMake files in PREFIX
	install -d "$(C_ROOT)/include" "$(C_ROOT)/lib/pkgconfig" "$(C_ROOT)/lib/cmake/dlbridge"
	install -m 644 include/* "$(C_ROOT)/include"
	install -m 644 $(C_BUILD)/release/libdlbridge.a "$(C_ROOT)/lib"
	install -m 755 $(C_BUILD)/release/libdlbridge.so "$(C_ROOT)/lib/libdlbridge.so.$(C_VERSION)"
	ln -sf libdlbridge.so.$(C_VERSION) "$(C_ROOT)/lib/libdlbridge.so.$(C_ABI)"
	ln -sf libdlbridge.so.$(C_ABI) "$(C_ROOT)/lib/libdlbridge.so"
	$(call c_configure,dlbridge.pc,pkgconfig)
	$(call c_configure,dlbridgeConfig.cmake,cmake/dlbridge)
	$(call c_configure,dlbridgeConfigVersion.cmake,cmake/dlbridge)

test-c: c-library $(TOOLS) ## C and C++ programs against an installed copy, under valgrind
	CARGO_TARGET_DIR=$(CARGO_TARGET_DIR) $(PYTHON) -m pytest interop/c $(PYTEST_ARGS)
