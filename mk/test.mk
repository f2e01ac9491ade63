# Each tests/unit/test_*.c is one cmocka program; the folder's other files are shared helpers.
UNIT_SOURCES := $(wildcard tests/unit/test_*.c)
UNIT_HELPERS := $(filter-out $(UNIT_SOURCES),$(wildcard tests/unit/*.c))

$(BUILD)/tests/helpers.a: $(call objects_of,$(UNIT_HELPERS))
	@mkdir -p $(@D)
	@rm -f $@
	@$(AR) rcs $@ $^

$(BUILD)/tests/%: $(BUILD)/obj/tests/unit/%.o $(BUILD)/tests/helpers.a $(BUILD)/liblathe.a
	$(CC) $(LDFLAGS) $(SANITIZE_FLAGS) -o $@ $^ -lcmocka $(CORE_LIBS)
