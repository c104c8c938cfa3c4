# Fuzzes the C++ core. (setup.py builds the extension.)
#
#   make -C ext fuzz [DURATION=60] [SEED=1]
#   make -C ext fuzz SANITIZE=thread

DURATION ?= 60
SEED ?= 1
SANITIZE ?= address,undefined
BUILD ?= ../build/fuzz/$(notdir $(CXX))-$(SANITIZE)
# An emulator, for a cross compiler's output.
RUN ?=

SOURCES := fuzz.cpp encoder.cpp learner.cpp merger.cpp
FLAGS := -std=c++17 -O1 -g -pthread -Wall -Wextra -D_GLIBCXX_ASSERTIONS \
	-fsanitize=$(SANITIZE) -fno-sanitize-recover=all

.PHONY: fuzz
fuzz: $(BUILD)/vector $(BUILD)/scalar
	$(RUN) $(BUILD)/vector $(DURATION) $(SEED)
	$(RUN) $(BUILD)/scalar $(DURATION) $(SEED)

$(BUILD)/scalar: FLAGS += -DBPE_NO_SIMD
$(BUILD)/vector $(BUILD)/scalar: $(SOURCES) $(wildcard *.h)
	mkdir -p $(BUILD)
	$(CXX) $(FLAGS) $(CXXFLAGS) $(SOURCES) -o $@
