# `make check`, the inner loop: the C tests and the conformance suite. It installs nothing.
CHECKS = $(addprefix check/,$(basename $(notdir $(UNIT_SOURCES))))

.PHONY: check
check:
	@$(MAKE) $(IN_PARALLEL) --silent --keep-going $(CHECKS)
	@echo "All $(words $(CHECKS)) programs passed."

# No such file is made, so it always runs. Only a failure shows its output.
check/%: $(BUILD)/tests/%
	@if LATHE_BUILD='$(BUILD)' $< >$<.log 2>&1; then echo "ok   $*"; \
	else cat $<.log; echo "FAIL $*"; exit 1; fi
