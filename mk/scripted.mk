# The back end that the server's tests load in place of CUDA's, to give a model its lines.
$(BUILD)/liblathe-scripted.so: $(BUILD)/obj/tests/scripted/scripted_backend.o $(BUILD)/liblathe.a
	@$(CC) $(LDFLAGS) $(SANITIZE_FLAGS) -shared -o $@ $^ $(CORE_LIBS)

test-programs: $(BUILD)/liblathe-scripted.so
