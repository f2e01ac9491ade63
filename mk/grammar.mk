# `make bench-grammar MODEL=PATH`. See docs/structured-output.md.
$(BUILD)/bench/grammar_masks: $(BUILD)/obj/bench/grammar_masks.o $(BUILD)/liblathe.a
	@mkdir -p $(@D)
	@$(CC) $(LDFLAGS) $(SANITIZE_FLAGS) -o $@ $^ $(CORE_LIBS)

.PHONY: bench-grammar
bench-grammar: export LATHE_BENCH_MODEL := $(value MODEL)
bench-grammar: $(BUILD)/bench/grammar_masks
	@$< "$$LATHE_BENCH_MODEL"
