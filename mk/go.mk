# The oracle for Go templates, built with conda-forge's Go. Its tests are skipped without micromamba.
GO_VERSION := 1.26
GO_HOME := $(abspath $(BUILD))/go
ifneq ($(shell command -v micromamba 2>/dev/null),)
export GO_TEMPLATE_ORACLE := $(abspath $(BUILD))/tests/go_oracle
endif

.PHONY: go-oracle
go-oracle: $(if $(GO_TEMPLATE_ORACLE),$(BUILD)/tests/go_oracle)

# Go itself is large and needed only here, so it does not stay.
$(BUILD)/tests/go_oracle: tests/reference/go_oracle/main.go
	@echo "Installing Go from conda-forge, to build $(@F)." >&2
	@rm -rf "$(GO_HOME)"
	@micromamba create --yes --quiet --prefix "$(GO_HOME)" --override-channels \
		--channel conda-forge 'go-nocgo=$(GO_VERSION)'
	@GOCACHE="$(GO_HOME)/cache" GOTOOLCHAIN=local CGO_ENABLED=0 "$(GO_HOME)/bin/go" build -o "$@" $<
	@rm -rf "$(GO_HOME)"
