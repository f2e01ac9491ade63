# `make bench-draft-heads MODEL=PATH [HEAD=PATH] [TEXT=PATH]`. See docs/engine.md.
SCRIPTED_DRAFTS := $(BUILD)/obj/bench/scripted_drafts.o $(BUILD)/liblathe.a

$(BUILD)/obj/tests/scripted/draft_rig.o $(TIDY)/tests/scripted/draft_rig.c.passed: C_FLAGS += -Ibench

$(BUILD)/bench/draft_heads: $(BUILD)/obj/bench/draft_heads.o $(SCRIPTED_DRAFTS)
$(BUILD)/tests/draft_rig: $(BUILD)/obj/tests/scripted/draft_rig.o $(SCRIPTED_DRAFTS)
$(BUILD)/tests/head_rig: $(BUILD)/obj/tests/scripted/head_rig.o $(BUILD)/liblathe.a
$(BUILD)/bench/draft_heads $(BUILD)/tests/draft_rig $(BUILD)/tests/head_rig:
	@mkdir -p $(@D)
	@$(CC) $(LDFLAGS) $(SANITIZE_FLAGS) -o $@ $^ $(CORE_LIBS)

test-programs: $(BUILD)/tests/draft_rig $(BUILD)/tests/head_rig

.PHONY: bench-draft-heads
bench-draft-heads: export LATHE_BENCH_MODEL := $(value MODEL)
bench-draft-heads: export LATHE_BENCH_HEAD := $(or $(value HEAD),-)
bench-draft-heads: export LATHE_BENCH_TEXT := $(or $(value TEXT),-)
bench-draft-heads: $(BUILD)/bench/draft_heads
	@$< "$$LATHE_BENCH_MODEL" "$$LATHE_BENCH_HEAD" "$$LATHE_BENCH_TEXT"
