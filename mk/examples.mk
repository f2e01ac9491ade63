# Each examples/*.c is one program, linked with the shared library as a user's would be.
EXAMPLES := $(patsubst %.c,$(BUILD)/%,$(wildcard examples/*.c))

all: $(EXAMPLES)

$(EXAMPLES): $(BUILD)/examples/%: $(BUILD)/obj/examples/%.o $(BUILD)/$(LIBRARY_LINK)
	@mkdir -p $(@D)
	@$(CC) $(LDFLAGS) $(SANITIZE_FLAGS) -o $@ $< -L$(BUILD) -Wl,-rpath,'$(OWN_FOLDER)/..' -llathe \
		$(call package_flags,--libs,json-c) -pthread
