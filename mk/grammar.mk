# The library with every symbol showing, so that Python can drive grammars directly.
$(BUILD)/tests/libinternal.so: $(call objects_of,$(LIBRARY_SOURCES))
	@mkdir -p $(@D)
	@$(CC) $(LDFLAGS) $(SANITIZE_FLAGS) -shared $(if $(ON_MACOS),,-Xlinker -Bsymbolic) \
		-o $@ $^ $(CORE_LIBS)

test-programs: $(BUILD)/tests/libinternal.so

$(BUILD)/bench/grammar_masks: $(BUILD)/obj/bench/grammar_masks.o $(BUILD)/liblathe.a
	@mkdir -p $(@D)
	@$(CC) $(LDFLAGS) $(SANITIZE_FLAGS) -o $@ $^ $(CORE_LIBS)

.PHONY: bench-grammar
bench-grammar: export LATHE_BENCH_MODEL := $(value MODEL)
bench-grammar: $(BUILD)/bench/grammar_masks
	@$< "$$LATHE_BENCH_MODEL"
