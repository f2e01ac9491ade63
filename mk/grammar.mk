# The library with every symbol showing, so that Python can drive grammars directly.
$(BUILD)/tests/libinternal.so: $(call objects_of,$(LIBRARY_SOURCES))
	@mkdir -p $(@D)
	@$(CC) $(LDFLAGS) $(SANITIZE_FLAGS) -shared -Wl,-Bsymbolic -o $@ $^ $(CORE_LIBS)

test-programs: $(BUILD)/tests/libinternal.so
