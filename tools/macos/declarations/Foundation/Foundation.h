// The little of Foundation that csrc/ uses, declared by us so that it compiles without Apple's SDK.
#pragma once

#include <objc/objc.h>

using NSInteger = long;
using NSUInteger = unsigned long;

__attribute__((objc_root_class))
@interface NSObject
@end

@interface NSString : NSObject
- (const char*)UTF8String;
@end

@interface NSArray : NSObject
- (NSUInteger)count;
- (id)objectAtIndex:(NSUInteger)index;
@end
