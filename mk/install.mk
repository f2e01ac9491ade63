# `make install`, `make uninstall` and `make package`. Only the systemd unit records the prefix, so
# an installation can be moved.
PREFIX ?= /usr/local
OBJCOPY ?= objcopy
STRIP ?= strip

# One object, in which only lathe_ names stay global: the rest cannot clash with a program's own.
STATIC_LIBRARY := $(BUILD)/public/liblathe.a
$(BUILD)/public/liblathe.a: $(call objects_of,$(LIBRARY_SOURCES))
	@mkdir -p $(@D)
ifeq ($(ON_MACOS),)
	@$(CC) -r -nostdlib $(if $(filter -flto%,$(CFLAGS)),-flinker-output=nolto-rel) -o $(@:.a=.o) $^
	@$(OBJCOPY) --wildcard --keep-global-symbol='lathe_*' $(@:.a=.o)
else
	@$(CC) -r -nostdlib $(EXPORT_FLAGS) -o $(@:.a=.o) $^
endif
	@rm -f $@
	@$(AR) rcs $@ $(@:.a=.o)
	@rm $(@:.a=.o)

# So that `sudo make install` has nothing left to build.
all: $(if $(SANITIZE),,$(STATIC_LIBRARY))

# Paths travel in the environment, where spaces and quotes are safe. Some shells leave "=~/" as it is.
install uninstall: export LATHE_PREFIX = $(PREFIX)
install uninstall: export LATHE_DESTDIR = $(DESTDIR)
# The checkout is refused, since uninstalling there would delete include/lathe.h.
find_root = absolute() { case $$1 in \~ | \~/*) printf %s "$$HOME$${1\#?}";; \
		'' | /*) printf %s "$$1";; *) printf %s "$$PWD/$$1";; esac; }; \
	LATHE_PREFIX=$$(absolute "$$LATHE_PREFIX"); root=$$(absolute "$$LATHE_DESTDIR")$$LATHE_PREFIX; \
	if [ "$${root:-.}" -ef . ]; then echo "PREFIX is empty, or is the checkout itself" >&2; exit 1; fi

# Each is SOURCE:DESTINATION. A source that ends in .in has its @NAMES@ filled in.
INSTALLED_FILES = \
	$(BUILD)/lathe:bin/lathe \
	$(BUILD)/$(LIBRARY_FILE):lib/$(LIBRARY_FILE) \
	$(STATIC_LIBRARY):lib/liblathe.a \
	include/lathe.h:include/lathe.h \
	packaging/lathe.pc.in:lib/pkgconfig/lathe.pc \
	packaging/lathe-config.cmake.in:lib/cmake/lathe/lathe-config.cmake \
	packaging/lathe-config-version.cmake.in:lib/cmake/lathe/lathe-config-version.cmake \
	packaging/completions/lathe.bash:share/bash-completion/completions/lathe \
	packaging/completions/_lathe:share/zsh/$(ZSH_FOLDER)/_lathe \
	packaging/completions/lathe.fish:share/fish/vendor_completions.d/lathe.fish \
	$(if $(ON_MACOS),,packaging/lathe.service.in:lib/systemd/system/lathe.service) \
	$(foreach file,README.md $(wildcard docs/* examples/* include/*),$(file):share/doc/lathe/$(file))
# Debian's zsh looks in a folder of its own under /usr.
ZSH_FOLDER = $(if $(and $(filter /usr,$(PREFIX)),$(wildcard /etc/debian_version)),vendor-completions,site-functions)
# Those that have been built are installed.
PLUGINS ?= cuda mlx
PLUGIN_FILES = $(PLUGINS:%=$(BUILD)/liblathe-%.so) $(if $(filter mlx,$(PLUGINS)),$(MLX_RUNTIME_FILES))
MANUAL_PAGE := share/man/man1/lathe.1

.PHONY: install uninstall package
# Files are unlinked first, so a server that is running keeps the old ones.
install: all $(STATIC_LIBRARY)
	@set -e; umask 022; $(find_root); \
	place() { mkdir -p "$$root/$${1%/*}"; rm -f "$$root/$$1"; cat >"$$root/$$1"; }; \
	prefix=$$(printf %s "$$LATHE_PREFIX" | sed 's/[\\&|]/\\&/g; s/%/%%/g'); \
	for pair in $(INSTALLED_FILES); do \
		source=$${pair%%:*}; \
		case $$source in \
		*.in) sed -e "s|@PREFIX@|$$prefix|" -e 's|@VERSION@|$(VERSION)|' \
			-e 's|@LIBRARY_FILE@|$(LIBRARY_FILE)|' -e 's|@CORE_LIBS@|$(strip $(CORE_LIBS))|' \
			$$source | place $${pair#*:};; \
		*) place $${pair#*:} <$$source;; \
		esac; \
	done; \
	chmod 755 "$$root/bin/lathe"; \
	ln -sf $(LIBRARY_FILE) "$$root/lib/$(LIBRARY_LINK)"; \
	manual=$$($(BUILD)/lathe manual); printf '%s\n' "$$manual" | place $(MANUAL_PAGE); \
	rm -f "$$root"/lib/lathe/liblathe-*.so; \
	for file in $(PLUGIN_FILES); do \
		[ ! -e $$file ] || place lib/lathe/$${file##*/} <$$file; \
	done; \
	if [ -z "$$LATHE_DESTDIR$(ON_MACOS)" ] && [ $$(id -u) = 0 ]; then \
		case $${LATHE_PREFIX%/} in /usr | /usr/local) /sbin/ldconfig || true;; esac; \
	fi; \
	echo "Installed lathe $(VERSION) in $$root"

uninstall:
	@set -e; $(find_root); [ -d "$$root" ] || exit 0; cd "$$root"; \
	for pair in $(INSTALLED_FILES) :lib/$(LIBRARY_LINK) :$(MANUAL_PAGE); do rm -f $${pair#*:}; done; \
	rm -f lib/lathe/liblathe-*.so $(addprefix lib/lathe/,$(notdir $(MLX_RUNTIME_FILES))); \
	rmdir lib/lathe lib/cmake/lathe share/doc/lathe/* share/doc/lathe 2>/dev/null || true

PACKAGES ?= $(BUILD)/packages
ARCHIVE_NAME := lathe-$(VERSION)-$(if $(ON_MACOS),macos,linux)-$(ARCHITECTURE)
# On Linux the MLX plug-in is only for tests, and needs libraries that are not packaged.
stage = $(MAKE) -o all install PREFIX=$(1) DESTDIR="$$work/$(2)" $(if $(ON_MACOS),,PLUGINS=cuda) >/dev/null; \
	for file in "$$work/$(2)$(1)"/bin/* "$$work/$(2)$(1)"/lib/liblathe.a \
		"$$work/$(2)$(1)"/lib/$(LIBRARY_FILE) "$$work/$(2)$(1)"/lib/lathe/liblathe-*; do \
		[ ! -e "$$file" ] || $(STRIP) $(if $(ON_MACOS),-x,--strip-unneeded -R .comment) "$$file"; \
	done

package: all $(STATIC_LIBRARY)
	+@set -e; mkdir -p $(PACKAGES); work=$$(mktemp -d); trap 'rm -rf "$$work"' EXIT; \
	$(call stage,/usr/local,archive); \
	mv "$$work/archive/usr/local" "$$work/$(ARCHIVE_NAME)"; \
	tar -czf $(PACKAGES)/$(ARCHIVE_NAME).tar.gz -C "$$work" \
		$(if $(ON_MACOS),--uid 0 --gid 0,--owner=0 --group=0) $(ARCHIVE_NAME); \
	echo $(PACKAGES)/$(ARCHIVE_NAME).tar.gz; \
	if command -v dpkg-shlibdeps >/dev/null; then \
		$(call stage,/usr,deb); packaging/make-deb.sh "$$work/deb" $(PACKAGES) $(VERSION); \
	else echo "No .deb was made: that needs Debian's dpkg-dev." >&2; fi

# For CMakeLists.txt.
print-%:
	@echo '$(strip $($*))'
