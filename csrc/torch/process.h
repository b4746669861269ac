// The objects that exist once per process.
#pragma once

#include "core/label_ids.h"
#include "core/labels.h"
#include "core/lasting.h"
#include "core/ledger.h"

namespace inductor_mem {

inline Lasting<Ledger> the_ledger;
inline Lasting<LabelIds> the_label_ids;
inline Lasting<LabelTexts> the_label_texts;

inline Ledger& ledger() { return the_ledger.value; }
inline LabelIds& label_ids() { return the_label_ids.value; }
inline LabelTexts& label_texts() { return the_label_texts.value; }

}  // namespace inductor_mem
